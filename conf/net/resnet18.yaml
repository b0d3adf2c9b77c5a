name: resnet18
build:
  _target_: torchvision.models.resnet18
  num_classes: ${input.classes}
