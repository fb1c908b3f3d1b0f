import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Types;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.Converter;

/** Answers each line of JSON with one. The Python class Debezium describes the commands. */
public class Engine {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final List<SourceRecord> RECORDS = new CopyOnWriteArrayList<>();
  private static volatile Exception ended;

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    // The libraries log to standard output.
    System.setOut(System.err);
    var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = lines.readLine(); line != null; line = lines.readLine()) {
      try {
        answers.println(JSON.writeValueAsString(Map.of("ok", answer(JSON.readTree(line)))));
      } catch (Exception | LinkageError failure) {
        StringWriter trace = new StringWriter();
        failure.printStackTrace(new PrintWriter(trace));
        answers.println(JSON.writeValueAsString(Map.of("error", trace.toString())));
      }
    }
    System.exit(0);
  }

  private static Object answer(JsonNode request) throws Exception {
    Map<String, String> settings = new HashMap<>();
    request.path("settings").properties().forEach(it -> settings.put(it.getKey(), it.getValue().asText()));
    if (ended != null) {
      throw ended;
    }
    return switch (request.get("command").asText()) {
      case "sql" -> sql(request.get("url").asText(), request.get("statement").asText());
      case "start" -> start(settings);
      case "topics" -> RECORDS.stream().map(SourceRecord::topic).toList();
      case "records" -> records(request.get("converter").asText(), settings);
      default -> throw new IllegalArgumentException(request.toString());
    };
  }

  private static Object start(Map<String, String> settings) {
    Properties properties = new Properties();
    properties.putAll(settings);
    DebeziumEngine.CompletionCallback onEnd = (success, message, cause) -> ended = new Exception(message, cause);
    var builder = DebeziumEngine.create(Connect.class).using(properties).using(onEnd);
    new Thread(builder.notifying(event -> RECORDS.add(event.value())).build()).start();
    return true;
  }

  private static Object records(String converter, Map<String, String> settings) throws Exception {
    Converter keys = (Converter) Class.forName(converter).getConstructor().newInstance();
    Converter values = (Converter) Class.forName(converter).getConstructor().newInstance();
    keys.configure(settings, true);
    values.configure(settings, false);
    List<Object> written = new ArrayList<>();
    for (SourceRecord record : RECORDS) {
      byte[] key = keys.fromConnectData(record.topic(), record.keySchema(), record.key());
      byte[] value = values.fromConnectData(record.topic(), record.valueSchema(), record.value());
      written.add(Arrays.asList(record.topic(), key, value));
    }
    return written;
  }

  private static Object sql(String url, String text) throws Exception {
    Class.forName(url.startsWith("jdbc:mysql") ? "com.mysql.cj.jdbc.Driver" : "org.postgresql.Driver");
    List<Object> rows = new ArrayList<>();
    try (var connection = DriverManager.getConnection(url);
        var statement = connection.createStatement()) {
      ResultSet result = statement.execute(text) ? statement.getResultSet() : null;
      while (result != null && result.next()) {
        rows.add(row(result));
      }
    }
    return rows;
  }

  private static Map<String, String> row(ResultSet result) throws SQLException {
    Map<String, String> row = new HashMap<>();
    var columns = result.getMetaData();
    for (int at = 1; at <= columns.getColumnCount(); at++) {
      boolean isBinary = List.of(Types.BINARY, Types.VARBINARY).contains(columns.getColumnType(at));
      boolean hasBytes = isBinary && result.getBytes(at) != null;
      row.put(columns.getColumnLabel(at), hasBytes ? HexFormat.of().formatHex(result.getBytes(at)) : result.getString(at));
    }
    return row;
  }
}
