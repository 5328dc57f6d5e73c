"""Code that the Hopper and portable backends share. Its device functions are plain Triton, which Gluon can call too."""
