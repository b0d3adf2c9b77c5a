# net=own net.build._target_=mine.py:MyNet +net.build.width=32
name: own
build:
  _target_: ???
