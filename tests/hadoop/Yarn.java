import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.ha.HAServiceProtocol.RequestSource;
import org.apache.hadoop.ha.HAServiceProtocol.StateChangeRequestInfo;
import org.apache.hadoop.yarn.api.records.NodeLabel;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.LocalDirsHandlerService;
import org.apache.hadoop.yarn.server.nodemanager.NodeManager;
import org.apache.hadoop.yarn.server.nodemanager.ResourceView;
import org.apache.hadoop.yarn.server.nodemanager.webapp.WebServer;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.server.security.ApplicationACLsManager;
import org.apache.hadoop.yarn.util.resource.ResourceUtils;

/**
 * Hadoop's own ResourceManager and NodeManagers, which talk over RPC and enforce memory as on a real
 * cluster. The hosts are 127.0.0.2 and 127.0.0.3 in rack /a, and 127.0.0.4, which has the attribute
 * disk=ssd, in rack /b. That one also has the label of `rig.yarn.label` and the GPUs of `rig.yarn.gpus`.
 */
final class Yarn {
  private static final String[] HOSTS = {"127.0.0.2", "127.0.0.3", "127.0.0.4"};
  private static final String[] SERVICES = {"", "scheduler.", "resource-tracker.", "admin.", "webapp."};

  private final Configuration conf;
  private final List<String> managerIds;
  private final List<NodeManager> nodes = new ArrayList<>();

  /** Only the last web application of a JVM answers, and that must be the ResourceManager's. */
  private static final class NodeWithoutPages extends NodeManager {
    @Override
    protected WebServer createWebServer(
        Context context, ResourceView resources, ApplicationACLsManager acls, LocalDirsHandlerService dirs) {
      return new WebServer(context, resources, acls, dirs) {
        @Override
        protected void serviceStart() {}
      };
    }
  }

  /** Adds to the configuration what clients need. */
  Yarn(Configuration conf) throws IOException {
    this.conf = conf;
    boolean two = conf.getBoolean("rig.yarn.ha", false);
    managerIds = two ? List.of("rm1", "rm2") : List.of("");
    // All are held until the last is chosen, so that no port is chosen twice.
    List<ServerSocket> held = new ArrayList<>();
    for (String id : managerIds) {
      for (String service : SERVICES) {
        ServerSocket free = new ServerSocket(0, 1, InetAddress.getLoopbackAddress());
        held.add(free);
        String key = "yarn.resourcemanager." + service + "address" + (two ? "." + id : "");
        conf.set(key, "localhost:" + free.getLocalPort());
      }
    }
    for (ServerSocket free : held) {
      free.close();
    }
    if (two) {
      conf.set(YarnConfiguration.RM_HA_ENABLED, "true");
      conf.set(YarnConfiguration.RM_HA_IDS, String.join(",", managerIds));
      conf.set(YarnConfiguration.RM_CLUSTER_ID, "rig");
      conf.set(YarnConfiguration.AUTO_FAILOVER_ENABLED, "false");
      conf.set(YarnConfiguration.RECOVERY_ENABLED, "true");
      conf.set(YarnConfiguration.FS_RM_STATE_STORE_URI, local("state").toUri().toString());
      conf.set(YarnConfiguration.RM_WORK_PRESERVING_RECOVERY_SCHEDULING_WAIT_MS, "1000");
    }
  }

  void start() throws IOException {
    Files.writeString(local("racks"), HOSTS[0] + " /a\n" + HOSTS[1] + " /a\n" + HOSTS[2] + " /b\n");
    Configuration shared = new YarnConfiguration(conf);
    shared.set("net.topology.node.switch.mapping.impl", "org.apache.hadoop.net.TableMapping");
    shared.set("net.topology.table.file.name", local("racks").toString());
    shared.set(YarnConfiguration.FS_NODE_ATTRIBUTE_STORE_ROOT_DIR, local("attributes").toUri().toString());
    shared.set(YarnConfiguration.FS_NODE_LABELS_STORE_ROOT_DIR, local("labels").toUri().toString());
    if (conf.get("rig.yarn.gpus") != null) {
      // Only the daemons read this directory, so clients do not know the type.
      Files.writeString(
          local("resource-types.xml"),
          "<configuration><property><name>yarn.resource-types</name><value>yarn.io/gpu</value></property></configuration>");
      shared.addResource("resource-types.xml");
      ResourceUtils.resetResourceTypes(shared);
    }
    // A ResourceManager that becomes active reads its queues from this file.
    try (var out = Files.newOutputStream(local("capacity-scheduler.xml"))) {
      Configuration queues = new Configuration(false);
      conf.getValByRegex("^yarn.scheduler.capacity.").forEach(queues::set);
      queues.writeXml(out);
    }
    List<ResourceManager> managers = new ArrayList<>();
    for (String id : managerIds) {
      Configuration own = new YarnConfiguration(shared);
      own.set(YarnConfiguration.RM_HA_ID, id);
      ResourceManager manager = new ResourceManager();
      manager.init(own);
      manager.start();
      managers.add(manager);
    }
    if (managers.size() > 1) {
      StateChangeRequestInfo request = new StateChangeRequestInfo(RequestSource.REQUEST_BY_USER);
      managers.get(0).getRMContext().getRMAdminService().transitionToActive(request);
    }
    if (conf.get("rig.yarn.label") != null) {
      NodeLabel label = NodeLabel.newInstance(conf.get("rig.yarn.label"));
      managers.get(0).getRMContext().getNodeLabelManager().addToCluserNodeLabels(List.of(label));
    }
    for (String host : HOSTS) {
      startNode(new YarnConfiguration(shared), host);
    }
  }

  private void startNode(Configuration own, String host) throws IOException {
    own.set(YarnConfiguration.NM_BIND_HOST, host);
    own.set(YarnConfiguration.NM_ADDRESS, host + ":0");
    own.set(YarnConfiguration.NM_LOCALIZER_ADDRESS, host + ":0");
    own.set(YarnConfiguration.NM_WEBAPP_ADDRESS, host + ":0");
    own.set(YarnConfiguration.NM_LOCAL_DIRS, local("local/" + host).toString());
    own.set(YarnConfiguration.NM_LOG_DIRS, local("logs/" + host).toString());
    if (host.equals(HOSTS[2])) {
      Path script = Files.writeString(local("attributes.sh"), "#!/bin/sh\necho NODE_ATTRIBUTE:disk,STRING,ssd\n");
      script.toFile().setExecutable(true);
      // The provider named "config" would read the site's files, which all three hosts share.
      own.set(YarnConfiguration.NM_NODE_ATTRIBUTES_PROVIDER_CONFIG, "script");
      own.set(YarnConfiguration.NM_SCRIPT_BASED_NODE_ATTRIBUTES_PROVIDER_PATH, script.toString());
    }
    boolean isSpecial = host.equals(HOSTS[2]);
    if (isSpecial && conf.get("rig.yarn.label") != null) {
      Path script =
          Files.writeString(local("label.sh"), "#!/bin/sh\necho NODE_PARTITION:" + conf.get("rig.yarn.label") + "\n");
      script.toFile().setExecutable(true);
      own.set(YarnConfiguration.NM_NODE_LABELS_PROVIDER_CONFIG, "script");
      own.set(YarnConfiguration.NM_SCRIPT_BASED_NODE_LABELS_PROVIDER_PATH, script.toString());
    }
    if (conf.get("rig.yarn.gpus") != null) {
      own.set(YarnConfiguration.NM_RESOURCES_PREFIX + "yarn.io/gpu", isSpecial ? conf.get("rig.yarn.gpus") : "0");
      // What a node has is otherwise read once for the whole JVM.
      ResourceUtils.resetNodeResources();
    }
    NodeManager node = new NodeWithoutPages();
    node.init(own);
    node.start();
    nodes.add(node);
  }

  void stop() {
    nodes.parallelStream().forEach(NodeManager::stop);
  }

  private static Path local(String name) {
    return Path.of(name).toAbsolutePath();
  }
}
