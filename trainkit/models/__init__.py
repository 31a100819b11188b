"""Plain nn.Modules, each built from the shape of one input and the number of outputs."""

from trainkit.models.lenet import LeNet
from trainkit.models.mlp import MLP, Pretrained
from trainkit.models.resnet import ResNet
from trainkit.models.sequential import Sequential
from trainkit.models.slnn import SLNN

__all__ = ["MLP", "SLNN", "LeNet", "Pretrained", "ResNet", "Sequential"]
