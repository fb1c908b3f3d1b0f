import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.StringJoiner;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;

/** `Hdfs FOLDER URI` runs a NameNode and a DataNode, answers one tab-separated command a line, and ends with its input. */
public class Hdfs {
  public static void main(String[] args) throws Exception {
    var out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err);
    try {
      FileSystem fs = start(args[0], args[1]);
      var in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
      for (String line; (line = in.readLine()) != null; ) {
        try {
          out.println("{\"ok\": " + run(fs, line.split("\t")) + "}");
        } catch (java.io.IOException e) {
          out.println("{\"error\": " + quote(e.toString()) + "}");
        }
      }
    } catch (Exception | LinkageError e) {
      e.printStackTrace();
    }
    Runtime.getRuntime().halt(0);
  }

  private static FileSystem start(String folder, String uri) throws Exception {
    var conf = new Configuration();
    conf.set("fs.defaultFS", uri);
    conf.set("hadoop.tmp.dir", folder);
    conf.set("dfs.namenode.name.dir", "file://" + folder + "/names");
    conf.set("dfs.datanode.data.dir", "file://" + folder + "/blocks");
    for (String key : new String[] {"namenode.http-", "datanode.", "datanode.http.", "datanode.ipc."}) {
      conf.set("dfs." + key + "address", "127.0.0.1:0");
    }
    conf.set("dfs.datanode.hostname", "127.0.0.1");
    conf.set("dfs.namenode.metrics.logger.period.seconds", "0");
    conf.set("dfs.datanode.metrics.logger.period.seconds", "0");
    conf.set("dfs.namenode.safemode.extension", "0");
    conf.set("dfs.replication", "1");
    conf.set("dfs.permissions.enabled", "false");
    DefaultMetricsSystem.setMiniClusterMode(true);
    NameNode.format(conf);
    var names = NameNode.createNameNode(new String[0], conf).getNamesystem();
    var data = DataNode.createDataNode(new String[0], conf);
    while (!data.isDatanodeFullyStarted() || names.getNumLiveDataNodes() == 0 || names.getCapacityTotal() == 0) {
      Thread.sleep(100);
    }
    return FileSystem.get(conf);
  }

  private static Object run(FileSystem fs, String[] words) throws java.io.IOException {
    var path = new Path(words[1]);
    switch (words[0]) {
      case "list":
        var paths = new StringJoiner(",", "[", "]");
        if (fs.exists(path)) {
          for (var files = fs.listFiles(path, true); files.hasNext(); ) {
            paths.add(quote(files.next().getPath().toUri().getPath()));
          }
        }
        return paths;
      case "get":
        try (var in = fs.open(path)) {
          Files.write(Paths.get(words[2]), in.readAllBytes());
        }
        return true;
      case "put":
        try (var out = fs.create(path, true)) {
          out.write(Files.readAllBytes(Paths.get(words[2])));
        }
        return true;
      case "delete":
        return fs.delete(path, false);
      default:
        throw new IllegalArgumentException("no command " + words[0]);
    }
  }

  private static String quote(String text) {
    return '"' + text.replace("\\", "\\\\").replace("\"", "\\\"").replaceAll("\\p{Cntrl}", " ") + '"';
  }
}
