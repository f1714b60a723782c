"""`deploy/install.sh` and the units under a real systemd. See docs/install.md."""
