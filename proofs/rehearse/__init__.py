"""`make rehearse`: apps are built and deployed with SAM onto an emulator, then driven as an operator would."""
