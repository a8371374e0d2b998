"""The stubs that protoc generates from Gradwire's protos. `./dev format` writes them anew."""
