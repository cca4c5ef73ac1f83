"""llama.cpp's file format, read into and written from models of transformers."""

# llama.cpp ends an answer at these, whatever a file says.
TURN_ENDS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>", "<|endoftext|>"
