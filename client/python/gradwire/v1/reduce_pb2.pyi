import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from gradwire.v1 import tensor_pb2 as _tensor_pb2
from gradwire.v1 import weights_pb2 as _weights_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Combine(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMBINE_UNSPECIFIED: _ClassVar[Combine]
    COMBINE_MEDIAN: _ClassVar[Combine]
    COMBINE_TRIMMED_MEAN: _ClassVar[Combine]

class Reply(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REPLY_UNSPECIFIED: _ClassVar[Reply]
    REPLY_LATEST: _ClassVar[Reply]
    REPLY_NONE: _ClassVar[Reply]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_APPLIED: _ClassVar[Outcome]
    OUTCOME_ACCEPTED: _ClassVar[Outcome]
    OUTCOME_STALE: _ClassVar[Outcome]
    OUTCOME_NOT_FINITE: _ClassVar[Outcome]
    OUTCOME_FINISHED: _ClassVar[Outcome]
    OUTCOME_LATE: _ClassVar[Outcome]
    OUTCOME_SKIPPED: _ClassVar[Outcome]
    OUTCOME_PARTIAL: _ClassVar[Outcome]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_STARTING: _ClassVar[Phase]
    PHASE_LEAVING: _ClassVar[Phase]
COMBINE_UNSPECIFIED: Combine
COMBINE_MEDIAN: Combine
COMBINE_TRIMMED_MEAN: Combine
REPLY_UNSPECIFIED: Reply
REPLY_LATEST: Reply
REPLY_NONE: Reply
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_APPLIED: Outcome
OUTCOME_ACCEPTED: Outcome
OUTCOME_STALE: Outcome
OUTCOME_NOT_FINITE: Outcome
OUTCOME_FINISHED: Outcome
OUTCOME_LATE: Outcome
OUTCOME_SKIPPED: Outcome
OUTCOME_PARTIAL: Outcome
PHASE_UNSPECIFIED: Phase
PHASE_STARTING: Phase
PHASE_LEAVING: Phase

class Sgd(_message.Message):
    __slots__ = ("momentum", "dampening", "nesterov")
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    momentum: float
    dampening: float
    nesterov: bool
    def __init__(self, momentum: _Optional[float] = ..., dampening: _Optional[float] = ..., nesterov: _Optional[bool] = ...) -> None: ...

class Adam(_message.Message):
    __slots__ = ("beta1", "beta2", "eps", "amsgrad")
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    eps: float
    amsgrad: bool
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., amsgrad: _Optional[bool] = ...) -> None: ...

class RmsProp(_message.Message):
    __slots__ = ("alpha", "eps", "momentum", "centered")
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    alpha: float
    eps: float
    momentum: float
    centered: bool
    def __init__(self, alpha: _Optional[float] = ..., eps: _Optional[float] = ..., momentum: _Optional[float] = ..., centered: _Optional[bool] = ...) -> None: ...

class Adagrad(_message.Message):
    __slots__ = ("lr_decay", "initial_accumulator_value", "eps")
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr_decay: float
    initial_accumulator_value: float
    eps: float
    def __init__(self, lr_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class ParameterGroup(_message.Message):
    __slots__ = ("names", "learning_rate", "weight_decay", "maximize", "sgd", "adam", "adamw", "rmsprop", "adagrad", "all_remaining")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    SGD_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ALL_REMAINING_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    learning_rate: float
    weight_decay: float
    maximize: bool
    sgd: Sgd
    adam: Adam
    adamw: Adam
    rmsprop: RmsProp
    adagrad: Adagrad
    all_remaining: bool
    def __init__(self, names: _Optional[_Iterable[str]] = ..., learning_rate: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: _Optional[bool] = ..., sgd: _Optional[_Union[Sgd, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., adamw: _Optional[_Union[Adam, _Mapping]] = ..., rmsprop: _Optional[_Union[RmsProp, _Mapping]] = ..., adagrad: _Optional[_Union[Adagrad, _Mapping]] = ..., all_remaining: _Optional[bool] = ...) -> None: ...

class RoundPolicy(_message.Message):
    __slots__ = ("size", "min_size", "timeout", "sum", "overlap", "combine", "max_norm", "max_weight")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    COMBINE_FIELD_NUMBER: _ClassVar[int]
    MAX_NORM_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    size: int
    min_size: int
    timeout: _duration_pb2.Duration
    sum: bool
    overlap: bool
    combine: Combine
    max_norm: float
    max_weight: float
    def __init__(self, size: _Optional[int] = ..., min_size: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., sum: _Optional[bool] = ..., overlap: _Optional[bool] = ..., combine: _Optional[_Union[Combine, str]] = ..., max_norm: _Optional[float] = ..., max_weight: _Optional[float] = ...) -> None: ...

class Training(_message.Message):
    __slots__ = ("groups", "round", "max_staleness", "clip_norm", "max_steps", "worker_optimizer", "sparse_steps", "fragments")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    WORKER_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    SPARSE_STEPS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[ParameterGroup]
    round: RoundPolicy
    max_staleness: int
    clip_norm: float
    max_steps: int
    worker_optimizer: str
    sparse_steps: bool
    fragments: int
    def __init__(self, groups: _Optional[_Iterable[_Union[ParameterGroup, _Mapping]]] = ..., round: _Optional[_Union[RoundPolicy, _Mapping]] = ..., max_staleness: _Optional[int] = ..., clip_norm: _Optional[float] = ..., max_steps: _Optional[int] = ..., worker_optimizer: _Optional[str] = ..., sparse_steps: _Optional[bool] = ..., fragments: _Optional[int] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ("model", "training", "replace", "attempt")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    model: str
    training: Training
    replace: bool
    attempt: _tensor_pb2.Attempt
    def __init__(self, model: _Optional[str] = ..., training: _Optional[_Union[Training, _Mapping]] = ..., replace: _Optional[bool] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ...) -> None: ...

class ConfigureResponse(_message.Message):
    __slots__ = ("model", "training")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    training: Training
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., training: _Optional[_Union[Training, _Mapping]] = ...) -> None: ...

class Contributor(_message.Message):
    __slots__ = ("worker", "request_id", "weight", "metrics", "attempt")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    WORKER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    request_id: str
    weight: float
    metrics: _containers.ScalarMap[str, float]
    attempt: _tensor_pb2.Attempt
    def __init__(self, worker: _Optional[str] = ..., request_id: _Optional[str] = ..., weight: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ...) -> None: ...

class StepHeader(_message.Message):
    __slots__ = ("model", "contributor", "base", "reply", "reply_encoding", "groups", "model_id", "seniority", "schedule", "takes_rows", "takes_deltas", "provisional")
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTOR_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    REPLY_ENCODING_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    SENIORITY_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    TAKES_ROWS_FIELD_NUMBER: _ClassVar[int]
    TAKES_DELTAS_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    model: str
    contributor: Contributor
    base: _tensor_pb2.Version
    reply: Reply
    reply_encoding: _tensor_pb2.Encoding
    groups: _containers.RepeatedCompositeFieldContainer[ParameterGroup]
    model_id: str
    seniority: int
    schedule: _containers.ScalarMap[str, float]
    takes_rows: _containers.RepeatedScalarFieldContainer[str]
    takes_deltas: bool
    provisional: bool
    def __init__(self, model: _Optional[str] = ..., contributor: _Optional[_Union[Contributor, _Mapping]] = ..., base: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., reply: _Optional[_Union[Reply, str]] = ..., reply_encoding: _Optional[_Union[_tensor_pb2.Encoding, str]] = ..., groups: _Optional[_Iterable[_Union[ParameterGroup, _Mapping]]] = ..., model_id: _Optional[str] = ..., seniority: _Optional[int] = ..., schedule: _Optional[_Mapping[str, float]] = ..., takes_rows: _Optional[_Iterable[str]] = ..., takes_deltas: _Optional[bool] = ..., provisional: _Optional[bool] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("metrics",)
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, float]
    def __init__(self, metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("header", "chunk", "confirmation")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    header: StepHeader
    chunk: _tensor_pb2.TensorChunk
    confirmation: Confirmation
    def __init__(self, header: _Optional[_Union[StepHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., confirmation: _Optional[_Union[Confirmation, _Mapping]] = ...) -> None: ...

class RoundRecord(_message.Message):
    __slots__ = ("number", "closed_at", "duration", "workers", "total_weight", "metrics", "gradient_norm", "summed_on_arrival", "partial_workers", "weights", "norms", "outliers")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CLOSED_AT_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NORM_FIELD_NUMBER: _ClassVar[int]
    SUMMED_ON_ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_WORKERS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    number: int
    closed_at: _timestamp_pb2.Timestamp
    duration: _duration_pb2.Duration
    workers: _containers.RepeatedScalarFieldContainer[str]
    total_weight: float
    metrics: _containers.ScalarMap[str, float]
    gradient_norm: float
    summed_on_arrival: bool
    partial_workers: _containers.RepeatedScalarFieldContainer[str]
    weights: _containers.RepeatedScalarFieldContainer[float]
    norms: _containers.RepeatedScalarFieldContainer[float]
    outliers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, number: _Optional[int] = ..., closed_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., duration: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., workers: _Optional[_Iterable[str]] = ..., total_weight: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., gradient_norm: _Optional[float] = ..., summed_on_arrival: _Optional[bool] = ..., partial_workers: _Optional[_Iterable[str]] = ..., weights: _Optional[_Iterable[float]] = ..., norms: _Optional[_Iterable[float]] = ..., outliers: _Optional[_Iterable[str]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("outcome", "reason", "model", "round")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    reason: str
    model: _weights_pb2.ModelInfo
    round: RoundRecord
    def __init__(self, outcome: _Optional[_Union[Outcome, str]] = ..., reason: _Optional[str] = ..., model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., round: _Optional[_Union[RoundRecord, _Mapping]] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("result", "chunk", "version_number")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    VERSION_NUMBER_FIELD_NUMBER: _ClassVar[int]
    result: StepResult
    chunk: _tensor_pb2.TensorChunk
    version_number: int
    def __init__(self, result: _Optional[_Union[StepResult, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., version_number: _Optional[int] = ...) -> None: ...

class WorkerStep(_message.Message):
    __slots__ = ("model", "model_id", "seniority", "schedule", "checksum")
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    SENIORITY_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_id: str
    seniority: int
    schedule: _containers.ScalarMap[str, float]
    checksum: int
    def __init__(self, model: _Optional[str] = ..., model_id: _Optional[str] = ..., seniority: _Optional[int] = ..., schedule: _Optional[_Mapping[str, float]] = ..., checksum: _Optional[int] = ...) -> None: ...

class AllReduceHeader(_message.Message):
    __slots__ = ("group", "contributor", "round", "reply_encoding", "tag", "after_round", "step", "joining", "worker_step")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTOR_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REPLY_ENCODING_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    AFTER_ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    group: str
    contributor: Contributor
    round: RoundPolicy
    reply_encoding: _tensor_pb2.Encoding
    tag: str
    after_round: int
    step: int
    joining: bool
    worker_step: WorkerStep
    def __init__(self, group: _Optional[str] = ..., contributor: _Optional[_Union[Contributor, _Mapping]] = ..., round: _Optional[_Union[RoundPolicy, _Mapping]] = ..., reply_encoding: _Optional[_Union[_tensor_pb2.Encoding, str]] = ..., tag: _Optional[str] = ..., after_round: _Optional[int] = ..., step: _Optional[int] = ..., joining: _Optional[bool] = ..., worker_step: _Optional[_Union[WorkerStep, _Mapping]] = ...) -> None: ...

class AllReduceRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: AllReduceHeader
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, header: _Optional[_Union[AllReduceHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class AllReduceResult(_message.Message):
    __slots__ = ("outcome", "reason", "round", "step", "checksum", "schedule")
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    reason: str
    round: RoundRecord
    step: int
    checksum: int
    schedule: _containers.ScalarMap[str, float]
    def __init__(self, outcome: _Optional[_Union[Outcome, str]] = ..., reason: _Optional[str] = ..., round: _Optional[_Union[RoundRecord, _Mapping]] = ..., step: _Optional[int] = ..., checksum: _Optional[int] = ..., schedule: _Optional[_Mapping[str, float]] = ...) -> None: ...

class AllReduceResponse(_message.Message):
    __slots__ = ("result", "chunk")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    result: AllReduceResult
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, result: _Optional[_Union[AllReduceResult, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("model", "group", "worker", "training", "team")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    model: str
    group: str
    worker: str
    training: bool
    team: _tensor_pb2.TeamRank
    def __init__(self, model: _Optional[str] = ..., group: _Optional[str] = ..., worker: _Optional[str] = ..., training: _Optional[bool] = ..., team: _Optional[_Union[_tensor_pb2.TeamRank, _Mapping]] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("members", "refresh_from")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REFRESH_FROM_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedScalarFieldContainer[str]
    refresh_from: int
    def __init__(self, members: _Optional[_Iterable[str]] = ..., refresh_from: _Optional[int] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("model", "after_round", "follow")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    AFTER_ROUND_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    model: str
    after_round: int
    follow: bool
    def __init__(self, model: _Optional[str] = ..., after_round: _Optional[int] = ..., follow: _Optional[bool] = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("rounds",)
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    rounds: _containers.RepeatedCompositeFieldContainer[RoundRecord]
    def __init__(self, rounds: _Optional[_Iterable[_Union[RoundRecord, _Mapping]]] = ...) -> None: ...

class GetOptimizerStateRequest(_message.Message):
    __slots__ = ("model", "have")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HAVE_FIELD_NUMBER: _ClassVar[int]
    model: str
    have: _tensor_pb2.Version
    def __init__(self, model: _Optional[str] = ..., have: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ...) -> None: ...

class GetOptimizerStateResponse(_message.Message):
    __slots__ = ("model", "chunk", "pushed_since")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PUSHED_SINCE_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    chunk: _tensor_pb2.TensorChunk
    pushed_since: bool
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., pushed_since: _Optional[bool] = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("worker", "phase", "request_id", "keep_state", "whole", "steps", "schedule", "metadata", "attempt", "refreshes")
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_STATE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REFRESHES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    phase: Phase
    request_id: str
    keep_state: bool
    whole: bool
    steps: int
    schedule: _containers.ScalarMap[str, float]
    metadata: _containers.ScalarMap[str, str]
    attempt: _tensor_pb2.Attempt
    refreshes: int
    def __init__(self, worker: _Optional[str] = ..., phase: _Optional[_Union[Phase, str]] = ..., request_id: _Optional[str] = ..., keep_state: _Optional[bool] = ..., whole: _Optional[bool] = ..., steps: _Optional[int] = ..., schedule: _Optional[_Mapping[str, float]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ..., refreshes: _Optional[int] = ...) -> None: ...

class SetOptimizerStateHeader(_message.Message):
    __slots__ = ("model", "expected", "restore")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    model: str
    expected: _tensor_pb2.Version
    restore: Restore
    def __init__(self, model: _Optional[str] = ..., expected: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ...) -> None: ...

class SetOptimizerStateRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: SetOptimizerStateHeader
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, header: _Optional[_Union[SetOptimizerStateHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class SetOptimizerStateResponse(_message.Message):
    __slots__ = ("accepted", "model", "others_training")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OTHERS_TRAINING_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    model: _weights_pb2.ModelInfo
    others_training: bool
    def __init__(self, accepted: _Optional[bool] = ..., model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., others_training: _Optional[bool] = ...) -> None: ...

class GetWritesRequest(_message.Message):
    __slots__ = ("model", "worker", "base", "wait")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    model: str
    worker: str
    base: _tensor_pb2.Version
    wait: _duration_pb2.Duration
    def __init__(self, model: _Optional[str] = ..., worker: _Optional[str] = ..., base: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class GetWritesResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class CatchUpRequest(_message.Message):
    __slots__ = ("model", "number", "steps")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    model: str
    number: int
    steps: int
    def __init__(self, model: _Optional[str] = ..., number: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class CatchUpResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ...) -> None: ...

class RefreshRequest(_message.Message):
    __slots__ = ("model", "worker", "holds", "wait", "wanted")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    model: str
    worker: str
    holds: int
    wait: _duration_pb2.Duration
    wanted: int
    def __init__(self, model: _Optional[str] = ..., worker: _Optional[str] = ..., holds: _Optional[int] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., wanted: _Optional[int] = ...) -> None: ...

class RefreshResponse(_message.Message):
    __slots__ = ("model", "wanted")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    wanted: int
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., wanted: _Optional[int] = ...) -> None: ...
