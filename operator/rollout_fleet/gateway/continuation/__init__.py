"""How a response outlives its replica: another one takes the tokens so far as its prompt, and goes on."""
