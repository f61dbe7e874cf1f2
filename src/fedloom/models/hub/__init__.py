"""Pretrained models through transformers, which is imported only when one is used."""
