"""The arithmetic of products with frozen weights. This imports nothing heavy."""

import enum


class Precision(str, enum.Enum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"
