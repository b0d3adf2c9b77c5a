"""Results on disk: folders of plain files, and the machine that they came from."""
