"""Context IDs, which identify the field that a symbol belongs to.

Each ID selects separate rows of the model. Some are base values, to which the caller adds a small index.
"""

EVENT, RUN_LENGTH, STEP_SIZE, RETURN_RANK, RETURN_OFFSET, ANCESTOR, DISTANCE_BACK = range(7)
SHAPE = 8
REGISTER, REGISTER_RANK, REGISTER_LITERAL = 16, 24, 40
VALUE, VALUE_DELTA = 48, 56
STALL, SCHEDULE_FLAGS, REUSE, SCHEDULE_GROUP = range(80, 84)
