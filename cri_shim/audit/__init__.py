"""The audit log of exec, attach, port-forward and checkpoint sessions, and of denials."""
