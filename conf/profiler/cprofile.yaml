name: cprofile
