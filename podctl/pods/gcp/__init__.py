"""Google Cloud: logins, buckets, and the two APIs that make TPUs.

The modules here hold what both APIs share. `tpu_api` and `compute` have the same parts: `schema` and `api`
make the calls, `resources` finds a pod and derives its state, `pod` reaches its workers, `blueprint` builds
the request for one, `lifecycle` creates and deletes it, and `recovery` replaces it for a watcher.
"""
