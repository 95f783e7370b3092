"""From windows to answers: the forward pass, decoding and rereading."""
