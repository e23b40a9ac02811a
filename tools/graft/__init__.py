"""The BOS override on a pretrained model, without training. __main__.py has the steps in order."""
