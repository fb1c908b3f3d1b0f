package org.apache.hadoop.hdfs.server.datanode.web;

import java.io.Closeable;
import java.net.InetSocketAddress;
import java.nio.channels.ServerSocketChannel;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.server.datanode.DataNode;

/** Hides Hadoop's class of this name, which needs a Jetty that the jar lacks. There is no web UI or WebHDFS. */
public class DatanodeHttpServer implements Closeable {
  public DatanodeHttpServer(Configuration conf, DataNode node, ServerSocketChannel channel) {}

  public void start() {}

  @Override
  public void close() {}

  public InetSocketAddress getHttpAddress() {
    return new InetSocketAddress("127.0.0.1", 0);
  }

  public InetSocketAddress getHttpsAddress() {
    return null;
  }
}
