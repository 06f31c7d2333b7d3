"""Hugging Face's tensor names and safetensors files, read and written."""
