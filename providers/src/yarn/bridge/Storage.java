package mpictl;

import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.security.DigestInputStream;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.zip.GZIPInputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;

/** The file systems' verbs, and the launch contexts that point at their files. */
final class Storage {
  private static final Text SECRET = new Text("mpictl");
  private final Configuration conf;
  private final Map<String, LocalResource> resources = new HashMap<>();
  /** The file that fs.begin has opened. */
  private OutputStream draft;

  Storage(Configuration conf) {
    this.conf = conf;
  }

  void serve(Bridge.Call call) throws IOException {
    Path path = new Path(call.text());
    FileSystem fs = path.getFileSystem(conf);
    switch (call.verb) {
      case "fs.mkdir":
        if (!fs.exists(path.getParent())) {
          fs.mkdirs(path.getParent());
        }
        if (!FileSystem.mkdirs(fs, path, new FsPermission((short) 0700))) {
          throw new IOException("cannot make " + path);
        }
        // A NodeManager may not have the client's mount table.
        call.row(fs.resolvePath(fs.makeQualified(path)));
        break;
      case "fs.keep":
        if (!fs.exists(path)) {
          keep(fs, path, new Path(call.text()), call.text(), call.bytes());
        }
        break;
      case "fs.put":
        fs.copyFromLocalFile(new Path(new java.io.File(call.text()).toURI()), path);
        break;
      case "fs.write":
        try (OutputStream out = FileSystem.create(fs, path, new FsPermission((short) 0600))) {
          out.write(call.bytes());
        }
        break;
      case "fs.begin":
        IOUtils.closeStream(draft);
        // A directory that has been deleted must not come back.
        draft =
            fs.createNonRecursive(
                path, new FsPermission((short) 0600), true, 1 << 16,
                fs.getDefaultReplication(path), fs.getDefaultBlockSize(path), null);
        break;
      case "fs.add":
        draft.write(call.bytes());
        break;
      case "fs.finish":
        draft.close();
        Path name = new Path(call.text());
        // HDFS renames onto no file that exists, but other file systems do.
        call.row(!fs.exists(name) && fs.rename(path, name));
        break;
      case "fs.read":
        try (InputStream in = fs.open(path)) {
          byte[] buffer = new byte[1 << 20];
          for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
            call.row((Object) Arrays.copyOf(buffer, count));
          }
        }
        break;
      case "fs.list":
        for (FileStatus entry : fs.listStatus(path)) {
          call.row(entry.getPath().getName(), entry.getModificationTime());
        }
        break;
      case "fs.delete":
        fs.delete(path, true);
        break;
      default:
        throw new IllegalArgumentException(call.verb);
    }
  }

  /** Copies a local file by way of a draft, unless it is damaged or no longer has this SHA-256. */
  private static void keep(FileSystem fs, Path path, Path copy, String local, byte[] sha256) throws IOException {
    // A NodeManager does not notice a wrong checksum of gzip's.
    if (path.getName().endsWith(".gz")) {
      try (InputStream in = new GZIPInputStream(new FileInputStream(local), 1 << 16)) {
        IOUtils.copyBytes(in, new IOUtils.NullOutputStream(), 1 << 16);
      }
    }
    MessageDigest digest;
    try {
      digest = MessageDigest.getInstance("SHA-256");
    } catch (NoSuchAlgorithmException error) {
      throw new IOException(error);
    }
    try (InputStream in = new DigestInputStream(new FileInputStream(local), digest);
        OutputStream out = fs.create(copy)) {
      IOUtils.copyBytes(in, out, 1 << 16);
    }
    if (!MessageDigest.isEqual(digest.digest(), sha256)) {
      throw new IOException("it has changed since it was read");
    }
    // Another run may have got there first.
    if (!fs.rename(copy, path) && !fs.exists(path)) {
      throw new IOException("cannot make " + path);
    }
  }

  /**
   * Takes a command, a secret, and then the name and the URI of each file to localise. A name that
   * starts with "archive-" is unpacked, and kept on its host for the user's later applications.
   */
  ContainerLaunchContext launchContext(Bridge.Call call, Credentials credentials) throws IOException {
    String command = call.text();
    credentials.addSecretKey(SECRET, call.bytes());
    DataOutputBuffer tokens = new DataOutputBuffer();
    credentials.writeTokenStorageToStream(tokens);
    Map<String, LocalResource> files = new HashMap<>();
    while (call.hasMore()) {
      String name = call.text();
      files.put(name, resource(call.text(), name.startsWith("archive-")));
    }
    Map<String, String> environment = new HashMap<>();
    if (!UserGroupInformation.isSecurityEnabled()) {
      environment.put("HADOOP_USER_NAME", UserGroupInformation.getCurrentUser().getShortUserName());
    }
    return ContainerLaunchContext.newInstance(
        files,
        environment,
        java.util.Collections.singletonList(command),
        null,
        ByteBuffer.wrap(tokens.getData(), 0, tokens.getLength()),
        null);
  }

  private LocalResource resource(String uri, boolean isArchive) throws IOException {
    if (!resources.containsKey(uri)) {
      FileSystem fs = new Path(uri).getFileSystem(conf);
      FileStatus file = fs.getFileStatus(new Path(uri));
      resources.put(
          uri,
          LocalResource.newInstance(
              URL.fromPath(fs.resolvePath(file.getPath())),
              isArchive ? LocalResourceType.ARCHIVE : LocalResourceType.FILE,
              isArchive ? LocalResourceVisibility.PRIVATE : LocalResourceVisibility.APPLICATION,
              file.getLen(),
              file.getModificationTime()));
    }
    return resources.get(uri);
  }
}
