"""The process that owns the device, and the front end's way to it (`facade.Engine`)."""
