# Gives one DNS name the addresses of all the pods. See docs/deployment.md.
apiVersion: v1
kind: Service
metadata:
  name: phoenix-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: phoenix
  ports:
    - name: discovery
      port: 7399
