"""Many runs: resumable sweeps, and the comparison of methods."""
