export * as Cluster from "./ClusterWorker.ts"
