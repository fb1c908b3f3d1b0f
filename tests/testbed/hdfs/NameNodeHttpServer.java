package org.apache.hadoop.hdfs.server.namenode;

import java.net.InetSocketAddress;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.server.namenode.startupprogress.StartupProgress;

/** Hides Hadoop's class of this name, which needs a Jetty that the jar lacks. There is no web UI. */
public class NameNodeHttpServer {
  NameNodeHttpServer(Configuration conf, NameNode node, InetSocketAddress address) {}

  void start() {}

  void stop() {}

  public void join() {}

  InetSocketAddress getHttpAddress() {
    return new InetSocketAddress("127.0.0.1", 0);
  }

  InetSocketAddress getHttpsAddress() {
    return null;
  }

  void setFSImage(FSImage image) {}

  void setNameNodeAddress(InetSocketAddress address) {}

  void setStartupProgress(StartupProgress progress) {}
}
