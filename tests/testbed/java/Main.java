import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.Table;
import org.apache.iceberg.hadoop.HadoopTables;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.JsonNode;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.ObjectMapper;

/** Answers one JSON command a line, and ends with its input. */
public class Main {
  static final Configuration HADOOP = new Configuration();

  public static void main(String[] args) throws Exception {
    // Hadoop's checksum files go stale when another writer replaces the version hint.
    HADOOP.set("fs.file.impl", "org.apache.hadoop.fs.RawLocalFileSystem");
    var json = new ObjectMapper();
    var in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err);
    for (String line; (line = in.readLine()) != null; ) {
      try {
        out.println(json.writeValueAsString(Map.of("ok", run(json.readTree(line)))));
      } catch (Exception | LinkageError e) {
        var trace = new StringWriter();
        e.printStackTrace(new PrintWriter(trace));
        out.println(json.writeValueAsString(Map.of("error", trace.toString())));
      }
    }
    System.exit(0);
  }

  static Object run(JsonNode request) throws Exception {
    String command = request.get("command").asText();
    String location = request.get("table").asText();
    var tables = new HadoopTables(HADOOP);
    if (command.equals("catalog")) {
      return Rest.start(request.get("warehouse").asText());
    }
    if (command.equals("create")) {
      Fixtures.create(tables, location, request);
      return true;
    }
    Table table = tables.load(location);
    return switch (command) {
      case "rows" -> Reader.rows(table, request);
      case "vectorized" -> Reader.vectorized(table);
      case "files" -> Reader.files(table);
      default -> {
        Fixtures.change(table, command, request);
        yield true;
      }
    };
  }
}
