"""The record of a build, for `kopt inspect` and `kopt report`. Nothing here changes what a build keeps."""
