import org.apache.iceberg.hadoop.HadoopFileIO;
import org.apache.iceberg.inmemory.InMemoryFileIO;
import org.apache.iceberg.io.FileIO;
import org.apache.iceberg.io.InputFile;
import org.apache.iceberg.io.OutputFile;

/** Keeps the metadata files of a table in a bucket in memory, so that the catalog needs no cloud SDK. */
class CatalogIO implements FileIO {
  private static final FileIO DISK = new HadoopFileIO(Main.HADOOP);
  private static final FileIO MEMORY = new InMemoryFileIO();

  private static FileIO of(String path) {
    return path.startsWith("file:") ? DISK : MEMORY;
  }

  @Override
  public InputFile newInputFile(String path) {
    return of(path).newInputFile(path);
  }

  @Override
  public OutputFile newOutputFile(String path) {
    return of(path).newOutputFile(path);
  }

  @Override
  public void deleteFile(String path) {
    of(path).deleteFile(path);
  }
}
