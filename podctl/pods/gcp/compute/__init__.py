"""TPUs made through Compute Engine: one instance, or a managed instance group (MIG) of several.

podctl needs this second API because the Cloud TPU API now gets only fixes, and does not offer tpu7x.
"""
