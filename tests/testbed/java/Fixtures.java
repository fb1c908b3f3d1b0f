import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.iceberg.DataFile;
import org.apache.iceberg.FileFormat;
import org.apache.iceberg.GenericBlobMetadata;
import org.apache.iceberg.GenericStatisticsFile;
import org.apache.iceberg.PartitionKey;
import org.apache.iceberg.PartitionSpec;
import org.apache.iceberg.RowDelta;
import org.apache.iceberg.Schema;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.GenericAppenderFactory;
import org.apache.iceberg.data.GenericRecord;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.deletes.BaseDVFileWriter;
import org.apache.iceberg.deletes.PositionDelete;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.expressions.Literal;
import org.apache.iceberg.hadoop.HadoopTables;
import org.apache.iceberg.io.OutputFileFactory;
import org.apache.iceberg.puffin.Blob;
import org.apache.iceberg.puffin.Puffin;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.JsonNode;
import org.apache.iceberg.types.Types;

/** Writes and changes tables whose columns begin as `id` (long, required) and `part` (string). */
class Fixtures {
  static void create(HadoopTables tables, String location, JsonNode request) {
    var schema = new Schema(
        Types.NestedField.required(1, "id", Types.LongType.get()),
        Types.NestedField.optional(2, "part", Types.StringType.get()));
    var spec = PartitionSpec.builderFor(schema);
    if (request.path("partitioned").asBoolean()) {
      spec.identity("part");
    }
    Map<String, String> properties = new HashMap<>();
    request.path("properties").properties().forEach(e -> properties.put(e.getKey(), e.getValue().asText()));
    tables.create(schema, spec.build(), properties, location);
  }

  static void change(Table table, String command, JsonNode request) throws Exception {
    String name = request.path("name").asText();
    List<Long> ids = new ArrayList<>();
    request.path("ids").forEach(id -> ids.add(id.asLong()));
    switch (command) {
      case "append" -> table.newAppend().appendFile(dataFile(table, ids, request.path("part").asText("a"))).commit();
      case "append_noise" -> table.newAppend().appendFile(noise(table, request.get("rows").asInt())).commit();
      case "delete" -> delete(table, request.get("by").asText(), ids);
      case "delete_first_rows" -> deleteFirstRows(table, request.get("by").asText());
      case "add_column" -> {
        var type = Types.fromPrimitiveString(request.get("type").asText());
        Literal<?> initial = request.has("default") ? Literal.of(request.get("default").asText()) : null;
        table.updateSchema().addColumn(name, type, null, initial).commit();
      }
      case "set_default" ->
          table.updateSchema().updateColumnDefault(name, Literal.of(request.get("default").asText())).commit();
      case "drop_column" -> table.updateSchema().deleteColumn(name).commit();
      case "rename_column" -> table.updateSchema().renameColumn(name, request.get("to").asText()).commit();
      case "move_first" -> table.updateSchema().moveFirst(name).commit();
      case "bucket_instead" -> table.updateSpec().removeField("part").addField(Expressions.bucket("id", 2)).commit();
      case "unpartition" -> table.updateSpec().removeField("part").commit();
      case "sort" -> table.replaceSortOrder().desc("id").commit();
      case "set" -> table.updateProperties().set(name, request.get("to").asText()).commit();
      case "tag" -> table.manageSnapshots().createTag(name, head(table)).setMaxRefAgeMs(name, 1L << 40).commit();
      case "branch" -> table.manageSnapshots().createBranch(name, head(table)).setMinSnapshotsToKeep(name, 7).commit();
      case "statistics" -> statistics(table);
      case "rewrite_manifests" -> table.rewriteManifests().clusterBy(file -> "all").commit();
      case "expire" -> table.expireSnapshots().expireOlderThan(Long.MAX_VALUE).commit();
      default -> throw new IllegalArgumentException("no command " + command);
    }
  }

  private static long head(Table table) {
    return table.currentSnapshot().snapshotId();
  }

  private static OutputFileFactory outputs(Table table, FileFormat format) {
    return OutputFileFactory.builderFor(table, 1, 1).format(format).build();
  }

  /** One file, so all of `ids` must fall in one partition. */
  private static DataFile dataFile(Table table, List<Long> ids, String part) throws Exception {
    List<Record> rows = ids.stream().map(id -> GenericRecord.create(table.schema()).copy("id", id, "part", part)).toList();
    return dataFile(table, rows);
  }

  /** Ids from 0 in part `a`, each with a kilobyte that does not compress in the binary column `noise`. */
  private static DataFile noise(Table table, int count) throws Exception {
    var random = new java.util.Random(1);
    List<Record> rows = new ArrayList<>();
    for (long id = 0; id < count; id++) {
      var bytes = new byte[1024];
      random.nextBytes(bytes);
      rows.add(GenericRecord.create(table.schema()).copy("id", id, "part", "a", "noise", ByteBuffer.wrap(bytes)));
    }
    return dataFile(table, rows);
  }

  private static DataFile dataFile(Table table, List<Record> rows) throws Exception {
    var key = new PartitionKey(table.spec(), table.schema());
    key.partition(rows.get(0));
    var writer = new GenericAppenderFactory(table.schema(), table.spec()).setAll(table.properties())
        .newDataWriter(outputs(table, FileFormat.PARQUET).newOutputFile(), FileFormat.PARQUET, key);
    try (writer) {
      writer.write(rows);
    }
    return writer.toDataFile();
  }

  /** Deletes from the file of part `a`, in which a row's position must be its id. */
  private static void delete(Table table, String by, List<Long> ids) throws Exception {
    DataFile file;
    try (var tasks = table.newScan().filter(Expressions.equal("part", "a")).planFiles()) {
      file = tasks.iterator().next().file();
    }
    Schema key = table.schema().select("id");
    var factory = new GenericAppenderFactory(table.schema(), table.spec(), new int[] {1}, key, null);
    var output = outputs(table, FileFormat.PARQUET).newOutputFile();
    RowDelta delta = table.newRowDelta();
    switch (by) {
      case "position" -> {
        var writer = factory.newPosDeleteWriter(output, FileFormat.PARQUET, file.partition());
        try (writer) {
          ids.forEach(id -> writer.write(PositionDelete.<Record>create().set(file.location(), id, null)));
        }
        delta.addDeletes(writer.toDeleteFile());
      }
      case "equality" -> {
        var writer = factory.newEqDeleteWriter(output, FileFormat.PARQUET, file.partition());
        try (writer) {
          ids.forEach(id -> writer.write(GenericRecord.create(key).copy("id", id)));
        }
        delta.addDeletes(writer.toDeleteFile());
      }
      case "vector" -> {
        var writer = new BaseDVFileWriter(outputs(table, FileFormat.PUFFIN), path -> null);
        try (writer) {
          ids.forEach(id -> writer.delete(file.location(), id, table.spec(), file.partition()));
        }
        writer.result().deleteFiles().forEach(delta::addDeletes);
      }
      default -> throw new IllegalArgumentException("no deletes by " + by);
    }
    delta.commit();
  }

  /** Deletes the first row of every data file with one delete file. Only vectors may span partitions. */
  private static void deleteFirstRows(Table table, String by) throws Exception {
    var files = new TreeMap<String, DataFile>();
    try (var tasks = table.newScan().planFiles()) {
      tasks.forEach(task -> files.put(task.file().location(), task.file()));
    }
    RowDelta delta = table.newRowDelta();
    if (by.equals("vector")) {
      var writer = new BaseDVFileWriter(outputs(table, FileFormat.PUFFIN), path -> null);
      try (writer) {
        files.forEach((path, file) -> writer.delete(path, 0, table.spec(), file.partition()));
      }
      writer.result().deleteFiles().forEach(delta::addDeletes);
    } else {
      var output = outputs(table, FileFormat.PARQUET).newOutputFile();
      var writer = new GenericAppenderFactory(table.schema(), table.spec())
          .newPosDeleteWriter(output, FileFormat.PARQUET, files.firstEntry().getValue().partition());
      try (writer) {
        files.keySet().forEach(path -> writer.write(PositionDelete.<Record>create().set(path, 0, null)));
      }
      delta.addDeletes(writer.toDeleteFile());
    }
    delta.commit();
  }

  private static void statistics(Table table) throws Exception {
    String path = table.location() + "/metadata/" + head(table) + ".stats";
    var writer = Puffin.write(table.io().newOutputFile(path)).build();
    try (writer) {
      long sequence = table.currentSnapshot().sequenceNumber();
      writer.add(new Blob("apache-datasketches-theta-v1", List.of(1), head(table), sequence, ByteBuffer.allocate(8)));
    }
    var blobs = GenericBlobMetadata.from(writer.writtenBlobsMetadata());
    var file = new GenericStatisticsFile(head(table), path, writer.fileSize(), writer.footerSize(), blobs);
    table.updateStatistics().setStatistics(file).commit();
  }
}
