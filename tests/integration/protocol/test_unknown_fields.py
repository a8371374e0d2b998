"""A field from a newer release is refused, because ignoring it could change a result."""

import pytest
from support.bundles import spec
from support.stubs import refused

from gradwire.v1 import tensor_pb2 as pb

FIELD_127 = b"\xf8\x07\x01"


@pytest.mark.parametrize("within", ["spec", "part", "sparse"])
def test_in_any_part_of_a_spec(api, within):
    sent = spec("w", 0)
    (sent if within == "spec" else getattr(sent, within)).MergeFromString(FIELD_127)
    with refused("UNIMPLEMENTED", "UNKNOWN_FIELD", "field 127"):
        api.push_chunks([pb.TensorChunk(tensors=[sent], last=True)])
