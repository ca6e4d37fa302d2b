"""The sizes beyond which input is refused."""

MIB = 1 << 20

MESSAGE_BYTES = 64 * MIB
UNANNOUNCED_BYTES = 128 * 1024  # of a message that a server reads without first making room for it
UNPACKED_BYTES = 128 * MIB  # of the observations in one batch that travel packed
QTABLE_BYTES = 2048 * MIB
FILE_BYTES = 16 * 1024 * MIB
CHUNK_BYTES = 4 * MIB  # of a file
IMAGE_SIDE = 8192
CONFIG_BYTES = MIB
ANNOTATION_BYTES = 4 * MIB  # of the JSON of one argument
NAME_BYTES = 1000
TAGS = 64
TAG_BYTES = 200
NOTES_BYTES = 16 * 1024
NESTING = 32
INFO_KEYS = 4096
DIMENSIONS = 16
NESTED_COLUMNS = 16384
DROP_REASONS = 64
OBJECTIVES = 1024  # of a vector reward
ENV_ARGUMENT_BYTES = 64 * 1024  # of the arguments of an env, a wrapper or a reset
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")  # NumPy's, whose states are kept
