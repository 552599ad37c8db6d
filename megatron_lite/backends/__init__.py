"""What can be trained, behind one interface: our decoder, or a transformers model."""
