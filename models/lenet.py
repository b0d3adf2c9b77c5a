from collections import OrderedDict

from torch import nn


def LeNet(channels: int = 1, side: int = 28, classes: int = 10) -> nn.Sequential:
    """LeNet-5 with ReLU and max pooling, for square images."""
    cells = side // 4 - 3
    if cells < 1:
        raise ValueError(f"LeNet needs images with a side of at least 16, not {side}")
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 6, 5),
            relu1=nn.ReLU(),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(6, 16, 5),
            relu2=nn.ReLU(),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            dense1=nn.Linear(16 * cells**2, 120),
            relu3=nn.ReLU(),
            dense2=nn.Linear(120, 84),
            relu4=nn.ReLU(),
            dense3=nn.Linear(84, classes),
        )
    )
