package mpictl;

import java.io.IOException;
import java.net.URI;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.SecurityUtil;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationReport;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.NodeAttribute;
import org.apache.hadoop.yarn.api.records.NodeReport;
import org.apache.hadoop.yarn.api.records.NodeState;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.QueueConfigurations;
import org.apache.hadoop.yarn.api.records.QueueInfo;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.ResourceInformation;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.client.api.YarnClientApplication;
import org.apache.hadoop.yarn.client.util.YarnClientUtils;
import org.apache.hadoop.yarn.conf.HAUtil;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.util.resource.ResourceUtils;

/** The verbs of a ResourceManager's client. */
final class Submitter {
  private static final String TYPE = "mpictl";

  private final Configuration conf;
  private final Storage storage;
  private final YarnClient yarn = YarnClient.createYarnClient();
  private ApplicationSubmissionContext created;

  /** The cluster uses Kerberos, and the user that the message names has neither a ticket nor a token. */
  private static final class NoTicket extends IOException {
    private static final long serialVersionUID = 1;

    NoTicket(String user) {
      super(user);
    }
  }

  Submitter(Configuration conf, Storage storage) throws IOException {
    UserGroupInformation user = UserGroupInformation.getCurrentUser();
    UserGroupInformation real = user.getRealUser() == null ? user : user.getRealUser();
    if (UserGroupInformation.isSecurityEnabled() && !real.hasKerberosCredentials() && user.getTokens().isEmpty()) {
      throw new NoTicket(real.getUserName());
    }
    this.conf = conf;
    this.storage = storage;
    conf.setInt(YarnConfiguration.YARN_CLIENT_APPLICATION_CLIENT_PROTOCOL_POLL_INTERVAL_MS, 50);
    yarn.init(conf);
    yarn.start();
  }

  void serve(Bridge.Call call) throws IOException, YarnException {
    switch (call.verb) {
      case "site":
        call.row(
            UserGroupInformation.getCurrentUser().getShortUserName(),
            FileSystem.get(conf).getHomeDirectory(),
            resourceManagers(),
            conf.getInt(YarnConfiguration.RM_SCHEDULER_MINIMUM_ALLOCATION_MB, 1024),
            conf.getBoolean(YarnConfiguration.RM_SCHEDULER_INCLUDE_PORT_IN_NODE_NAME, false),
            UserGroupInformation.isSecurityEnabled());
        break;
      case "nodes":
        for (NodeReport node : yarn.getNodeReports(NodeState.RUNNING)) {
          call.row(describe(node).toArray());
        }
        break;
      case "queue":
        QueueInfo queue = yarn.getQueueInfo(call.text());
        Map<String, QueueConfigurations> partitions = queue == null ? null : queue.getQueueConfigurations();
        if (partitions != null) {
          partitions.forEach(
              (label, limits) -> call.row(label, limits.getAbsoluteCapacity(), limits.getAbsoluteMaxCapacity()));
        }
        break;
      case "scheduler-page":
        SchedulerPage.send(conf, call);
        break;
      case "create":
        // An edge node may lack resource-types.xml.
        ResourceUtils.reinitializeResources(yarn.getResourceTypeInfo());
        YarnClientApplication application = yarn.createApplication();
        created = application.getApplicationSubmissionContext();
        Resource largest = application.getNewApplicationResponse().getMaximumResourceCapability();
        call.row(created.getApplicationId(), largest.getMemorySize(), largest.getVirtualCores(), gpus(largest));
        break;
      case "submit":
        submit(call);
        break;
      case "report":
        describe(yarn.getApplicationReport(ApplicationId.fromString(call.text())), call);
        break;
      case "reports":
        Set<String> user = Collections.singleton(UserGroupInformation.getCurrentUser().getShortUserName());
        for (ApplicationReport report : yarn.getApplications(null, user, Collections.singleton(TYPE), null)) {
          describe(report, call);
        }
        break;
      case "kill":
        yarn.killApplication(ApplicationId.fromString(call.text()), call.text());
        break;
      default:
        throw new IllegalArgumentException(call.verb);
    }
  }

  private static void describe(ApplicationReport report, Bridge.Call call) {
    call.row(
        report.getApplicationId(),
        report.getQueue(),
        report.getName(),
        report.getUser(),
        report.getTrackingUrl(),
        report.getStartTime(),
        report.getFinishTime(),
        report.getYarnApplicationState(),
        report.getApplicationType(),
        report.getHost(),
        report.getRpcPort(),
        report.getDiagnostics());
  }

  private static long gpus(Resource resource) {
    for (ResourceInformation kind : resource.getResources()) {
      if (kind.getName().equals(ResourceInformation.GPU_URI)) {
        return kind.getValue();
      }
    }
    return 0;
  }

  private String resourceManagers() {
    if (!HAUtil.isHAEnabled(conf)) {
      return conf.get(YarnConfiguration.RM_ADDRESS);
    }
    List<String> all = new ArrayList<>();
    for (String id : HAUtil.getRMHAIds(conf)) {
      String host = conf.get(HAUtil.addSuffix(YarnConfiguration.RM_HOSTNAME, id));
      all.add(conf.get(HAUtil.addSuffix(YarnConfiguration.RM_ADDRESS, id), host));
    }
    return String.join(" or ", all);
  }

  private static List<Object> describe(NodeReport node) {
    List<Object> row = new ArrayList<>();
    row.add(node.getNodeId().getHost());
    row.add(node.getNodeId().getPort());
    row.add(node.getCapability().getMemorySize());
    row.add(node.getUsed() == null ? 0 : node.getUsed().getMemorySize());
    row.add(node.getRackName());
    row.add(node.getNodeLabels() == null ? "" : String.join(",", node.getNodeLabels()));
    if (node.getNodeAttributes() != null) {
      for (NodeAttribute attribute : node.getNodeAttributes()) {
        row.add(attribute.getAttributeKey().getAttributeName());
        row.add(attribute.getAttributeValue());
      }
    }
    return row;
  }

  private void submit(Bridge.Call call) throws IOException, YarnException {
    created.setApplicationType(TYPE);
    // The ResourceManager lowers this to its own limit.
    created.setMaxAppAttempts(call.number());
    created.setKeepContainersAcrossApplicationAttempts(created.getMaxAppAttempts() > 1);
    created.setApplicationName(call.text());
    created.setQueue(call.text());
    created.setPriority(Priority.newInstance(call.number()));
    created.setNodeLabelExpression(call.optional());
    created.setApplicationTags(new HashSet<>(call.list()));
    created.setResource(Resource.newInstance(call.number(), 1));
    ContainerLaunchContext master = storage.launchContext(call, tokens(call.list()));
    String[] classpath =
        conf.getTrimmedStrings(
            YarnConfiguration.YARN_APPLICATION_CLASSPATH,
            YarnConfiguration.DEFAULT_YARN_CROSS_PLATFORM_APPLICATION_CLASSPATH);
    master.getEnvironment().put("CLASSPATH", String.join("<CPS>", classpath));
    created.setAMContainerSpec(master);
    yarn.submitApplication(created);
  }

  /** Delegation tokens for the file systems of these URIs. */
  private Credentials tokens(List<String> uris) throws IOException {
    Credentials credentials = new Credentials();
    if (!UserGroupInformation.isSecurityEnabled()) {
      return credentials;
    }
    credentials.addAll(UserGroupInformation.getCurrentUser().getCredentials());
    String renewer = YarnClientUtils.getRmPrincipal(conf);
    for (String uri : uris) {
      FileSystem fs = new Path(uri).getFileSystem(conf);
      fs.addDelegationTokens(renewer, credentials);
      for (FileSystem child : fs.getChildFileSystems() == null ? new FileSystem[] {fs} : fs.getChildFileSystems()) {
        addUnderHostName(credentials, child.getUri());
      }
    }
    return credentials;
  }

  /** Java files a token under the NameNode's IP address, and the agents look under its name. */
  private static void addUnderHostName(Credentials credentials, URI fs) {
    if (fs.getPort() < 0) {
      return;
    }
    Token<?> token = credentials.getToken(SecurityUtil.buildTokenService(fs));
    if (token != null) {
      Token<?> copy = token.copyToken();
      copy.setService(new Text(fs.getAuthority()));
      credentials.addToken(copy.getService(), copy);
    }
  }
}
