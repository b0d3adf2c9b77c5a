name: lenet
build:
  _target_: models.LeNet
  channels: ${input.channels}
  side: ${input.side}
  classes: ${input.classes}
