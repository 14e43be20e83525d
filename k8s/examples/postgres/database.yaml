apiVersion: apps/v1
kind: StatefulSet
metadata: {name: history}
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            # Not optional: without its Secret the pod waits, rather than begin an empty SQLite.
            - name: DUALPLANE_HISTORY_DATABASE
              valueFrom: {secretKeyRef: {name: history-database, key: url}}
