apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: true, resourceNamespace: dualplane, resourceName: kube-scheduler}
percentageOfNodesToScore: 100 # An owner's GPUs may be on any node.
podMaxBackoffSeconds: 2 # An idle GPU waits this long at most for a pod whose turn has come.
profiles:
  - schedulerName: dualplane
    plugins:
      # The extender checks every resource. It must hear of full nodes too, since borrowers may be what fills them.
      filter:
        disabled: [{name: NodeResourcesFit}]
      # It goes by priority alone, and would evict an owner for a borrower.
      postFilter:
        disabled: [{name: DefaultPreemption}]
extenders:
  - urlPrefix: http://127.0.0.1:8471
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    weight: 5
    nodeCacheCapable: true
    httpTimeout: 15s
