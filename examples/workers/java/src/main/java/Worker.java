// A worker on stock generated stubs. The README of examples/workers says what it does.
import com.google.protobuf.ByteString;
import gradwire.v1.*;
import io.grpc.Channel;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

public class Worker {
  static final String MODEL = "vector";
  static final int SIZE = 600_000, CHUNK_BYTES = 2 << 20;

  static ByteBuffer zeros() {
    return ByteBuffer.allocate(4 * SIZE).order(ByteOrder.LITTLE_ENDIAN);
  }

  // The bundle of the one tensor "w": its spec with the first bytes, and `last` with the last.
  static List<TensorChunk> bundle(byte[] bytes) {
    var spec = TensorSpec.newBuilder().setName("w").setDtype(DataType.DATA_TYPE_FLOAT32).addShape(SIZE);
    var chunks = new ArrayList<TensorChunk>();
    for (int offset = 0; offset < bytes.length; offset += CHUNK_BYTES) {
      int length = Math.min(CHUNK_BYTES, bytes.length - offset);
      var chunk = TensorChunk.newBuilder().setData(ByteString.copyFrom(bytes, offset, length));
      if (offset == 0) chunk.addTensors(spec);
      chunks.add(chunk.setLast(offset + length == bytes.length).build());
    }
    return chunks;
  }

  static byte[] train(Channel channel, String name, float target) throws Exception {
    var store = WeightsGrpc.newBlockingV2Stub(channel);
    var reduce = ReduceGrpc.newBlockingV2Stub(channel);
    ByteBuffer weights = zeros(), gradient = zeros();

    // Create the model unless it exists. A write returns false if the server has answered already.
    var push = store.push();
    var create = PushRequest.newBuilder();
    create.getHeaderBuilder().setModel(MODEL).setExpected(Version.newBuilder().setNumber(0));
    for (var chunk : bundle(weights.array())) {
      if (!push.write(create.setChunk(chunk).build())) break;
      create.clearHeader();
    }
    push.halfClose();
    push.read();

    ModelInfo info = null;
    for (var pull = store.pull(PullRequest.newBuilder().setModel(MODEL).build()); pull.hasNext(); ) {
      var response = pull.read();
      if (response.hasModel()) info = response.getModel();
      response.getChunk().getData().copyTo(weights);
    }

    var sgd = ParameterGroup.newBuilder().setAllRemaining(true).setLearningRate(0.5).setSgd(Sgd.newBuilder());
    var training = Training.newBuilder().addGroups(sgd).setRound(RoundPolicy.newBuilder().setSize(4));
    reduce.configure(ConfigureRequest.newBuilder().setModel(MODEL).setTraining(training).build());

    var step = reduce.step();
    while (info.getSteps() < 20) {
      for (int i = 0; i < SIZE; i++) gradient.putFloat(4 * i, weights.getFloat(4 * i) - target * (i % 7));
      var request = StepRequest.newBuilder();
      request.getHeaderBuilder().setModel(MODEL).setModelId(info.getId()).setBase(info.getVersion())
          .setContributor(Contributor.newBuilder().setWorker(name));
      for (var chunk : bundle(gradient.array())) {
        if (!step.write(request.setChunk(chunk).build())) break;
        request.clearHeader();
      }
      weights.clear();
      StepResponse response;
      do {
        response = step.read();
        response.getChunk().getData().copyTo(weights);
      } while (!response.hasResult());
      info = response.getResult().getModel();
    }
    step.halfClose();
    return weights.array();
  }

  public static void main(String[] args) throws Exception {
    if (args.length != 4) throw new IllegalArgumentException("usage: Worker ADDRESS NAME TARGET FILE");
    var channel = Grpc.newChannelBuilder(args[0], InsecureChannelCredentials.create()).build();
    try {
      Files.write(Path.of(args[3]), train(channel, args[1], Float.parseFloat(args[2])));
    } finally {
      channel.shutdownNow();
    }
  }
}
