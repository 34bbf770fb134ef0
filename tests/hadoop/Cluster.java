import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * HDFS and YARN in one JVM, on loopback. Arguments are a directory for the site's XML files and then
 * KEY=VALUE settings. It prints "ready" once the files are written, and runs until stdin closes.
 */
public final class Cluster {
  private static final String NAME_SERVICE = "rig";
  private static final String[] DEFAULTS = {
    "dfs.replication=1",
    "yarn.scheduler.capacity.root.queues=default",
    "yarn.scheduler.capacity.root.default.capacity=100",
    // At the usual tenth, a second application would wait for the first.
    "yarn.scheduler.capacity.maximum-am-resource-percent=1.0",
    "yarn.scheduler.minimum-allocation-mb=128",
    "yarn.nodemanager.resource.memory-mb=8192",
    "yarn.nodemanager.resource.cpu-vcores=8",
    // Otherwise the NodeManager leaves both checks of memory to cgroups, which it does not have here.
    "yarn.nodemanager.resource.memory.enforced=false",
    "yarn.nodemanager.container-monitor.interval-ms=1000",
    "yarn.nodemanager.env-whitelist=JAVA_HOME,HADOOP_CONF_DIR,HADOOP_OPTS,KRB5_CONFIG,PATH",
    "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage=100",
    // A ResourceManager that takes over learns of attributes no sooner than this.
    "yarn.nodemanager.node-attributes.resync-interval-ms=200",
    "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms=200",
    "yarn.nodemanager.remote-app-log-dir=/tmp/logs",
    // Tests also read the containers' logs where they were written.
    "yarn.log-aggregation.enable-local-cleanup=false",
    "yarn.resourcemanager.connect.max-wait.ms=120000",
    "yarn.resourcemanager.connect.retry-interval.ms=500",
  };

  private Cluster() {}

  public static void main(String[] args) {
    int status = 1;
    try {
      run(args);
      status = 0;
    } catch (Exception | LinkageError error) {
      error.printStackTrace();
    }
    // Hadoop leaves threads behind that would keep the JVM alive.
    Runtime.getRuntime().halt(status);
  }

  private static void run(String[] args) throws Exception {
    Configuration conf = new YarnConfiguration(new HdfsConfiguration());
    for (String setting : DEFAULTS) {
      set(conf, setting);
    }
    for (int index = 1; index < args.length; index++) {
      set(conf, args[index]);
    }
    UserGroupInformation.setConfiguration(conf);
    // With Kerberos, aggregation needs Hadoop's native library, which Maven does not have.
    conf.setBoolean(YarnConfiguration.LOG_AGGREGATION_ENABLED, !UserGroupInformation.isSecurityEnabled());
    startHdfs(conf);
    // As on a real site, where users are not HDFS's superuser.
    for (String shared : new String[] {"/tmp", "/user"}) {
      FileSystem.mkdirs(FileSystem.get(conf), new org.apache.hadoop.fs.Path(shared), new FsPermission("1777"));
    }
    Yarn yarn = new Yarn(conf);
    writeSite(conf, Path.of(args[0]));
    yarn.start();
    Inspector.start(conf);
    System.out.println("ready");
    System.in.transferTo(OutputStream.nullOutputStream());
    // This kills the containers.
    yarn.stop();
  }

  private static void set(Configuration conf, String setting) {
    String[] pair = setting.split("=", 2);
    conf.set(pair[0], pair[1]);
  }

  /** With two NameNodes the second is the active one, so that clients must fail over. */
  private static void startHdfs(Configuration conf) throws IOException {
    MiniDFSCluster.Builder builder = new MiniDFSCluster.Builder(conf, new File("hdfs").getAbsoluteFile());
    if (!conf.getBoolean("rig.hdfs.ha", false)) {
      builder.build().waitActive();
      return;
    }
    MiniDFSNNTopology.NSConf service = new MiniDFSNNTopology.NSConf(NAME_SERVICE);
    service.addNN(new MiniDFSNNTopology.NNConf("nn1")).addNN(new MiniDFSNNTopology.NNConf("nn2"));
    MiniDFSCluster hdfs = builder.nnTopology(new MiniDFSNNTopology().addNameservice(service)).build();
    hdfs.transitionToActive(1);
    hdfs.waitActive();
    conf.set("fs.defaultFS", "hdfs://" + NAME_SERVICE);
    conf.set("dfs.nameservices", NAME_SERVICE);
    conf.set("dfs.ha.namenodes." + NAME_SERVICE, "nn1,nn2");
    for (int index = 0; index < 2; index++) {
      String key = "dfs.namenode.rpc-address." + NAME_SERVICE + ".nn" + (index + 1);
      conf.set(key, "127.0.0.1:" + hdfs.getNameNodePort(index));
    }
    conf.set(
        "dfs.client.failover.proxy.provider." + NAME_SERVICE,
        "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider");
  }

  /** Writes what differs from Hadoop's defaults, each key in the file where a site would keep it. */
  private static void writeSite(Configuration live, Path dir) throws IOException {
    Configuration stock = new YarnConfiguration(new HdfsConfiguration());
    for (String file : new String[] {"core", "hdfs", "yarn"}) {
      Configuration site = new Configuration(false);
      for (Map.Entry<String, String> entry : live) {
        String key = entry.getKey();
        String home = key.startsWith("yarn.") ? "yarn" : key.startsWith("dfs.") ? "hdfs" : "core";
        // Classes of the test jar are not on a client's classpath.
        boolean rigOnly = key.startsWith("net.topology.") || key.startsWith("rig.");
        if (home.equals(file) && !rigOnly && !entry.getValue().equals(stock.getRaw(key))) {
          site.set(key, entry.getValue());
        }
      }
      try (OutputStream out = Files.newOutputStream(dir.resolve(file + "-site.xml"))) {
        site.writeXml(out);
      }
    }
  }
}
