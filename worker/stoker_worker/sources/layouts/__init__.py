"""One file for each way of keeping data. `base.py` is what they share; `detect.py` chooses."""
