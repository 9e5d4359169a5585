"""What every route stands on: bodies, replies, errors, access and observation."""
