"""The runtime's side of the Node Resource Interface. Only `service` loads at start."""
