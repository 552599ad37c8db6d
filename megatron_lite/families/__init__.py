"""The Hugging Face families that our decoder can express, one file each."""
