package mpictl;

import java.io.IOException;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.protocolrecords.RegisterApplicationMasterResponse;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.FinalApplicationStatus;
import org.apache.hadoop.yarn.api.records.PreemptionContainer;
import org.apache.hadoop.yarn.api.records.PreemptionMessage;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.client.api.AMRMClient;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.client.api.NMClient;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.util.resource.ResourceUtils;

/** The verbs of an ApplicationMaster whose containers all have one shape. */
final class Master {
  /** Starts are made apart from the heartbeat, since a dead NodeManager is tried for minutes. */
  private static final int STARTERS = 16;

  private static final int HEARTBEAT_WAIT_MS = 200;

  private final Storage storage;
  private final AMRMClient<ContainerRequest> scheduler = AMRMClient.createAMRMClient();
  private final NMClient nodes = NMClient.createNMClient();
  private final ExecutorService starters = Executors.newFixedThreadPool(STARTERS);
  private final Deque<ContainerRequest> asks = new ArrayDeque<>();
  private final Map<String, Container> granted = new HashMap<>();
  private final Queue<Object[]> unstarted = new ConcurrentLinkedQueue<>();
  private final ExecutorService heart = Executors.newSingleThreadExecutor();
  private Future<AllocateResponse> pending;

  Master(Configuration conf, Storage storage) {
    this.storage = storage;
    scheduler.init(conf);
    scheduler.start();
    nodes.init(conf);
    nodes.start();
  }

  void serve(Bridge.Call call) throws IOException, YarnException {
    switch (call.verb) {
      case "master.register":
        RegisterApplicationMasterResponse answer =
            scheduler.registerApplicationMaster(call.text(), call.number(), call.text());
        // This host may lack resource-types.xml.
        ResourceUtils.reinitializeResources(answer.getResourceTypes());
        Resource largest = answer.getMaximumResourceCapability();
        call.row(largest.getMemorySize(), largest.getVirtualCores());
        for (Container kept : answer.getContainersFromPreviousAttempts()) {
          call.row(kept.getId(), kept.getNodeId().getHost(), kept.getNodeId().getPort());
        }
        break;
      case "master.ask":
        ask(call);
        break;
      case "master.avoid":
        scheduler.updateBlacklist(call.list(), call.list());
        break;
      case "master.allocate":
        allocate(call);
        break;
      case "master.start":
        start(call);
        break;
      case "master.release":
        String id = call.text();
        granted.remove(id);
        scheduler.releaseAssignedContainer(ContainerId.fromString(id));
        break;
      case "master.finish":
        scheduler.unregisterApplicationMaster(FinalApplicationStatus.valueOf(call.text()), call.text(), null);
        break;
      default:
        throw new IllegalArgumentException(call.verb);
    }
  }

  /** Makes the number of open asks what the call says. */
  private void ask(Bridge.Call call) {
    int count = call.number();
    Resource shape = Resource.newInstance(call.number(), call.number());
    int gpus = call.number();
    if (gpus > 0) {
      shape.setResourceValue("yarn.io/gpu", gpus);
    }
    String label = call.optional();
    while (asks.size() > count) {
      scheduler.removeContainerRequest(asks.pop());
    }
    while (asks.size() < count) {
      asks.push(new ContainerRequest(shape, null, null, Priority.newInstance(1), true, label));
      scheduler.addContainerRequest(asks.peek());
    }
  }

  private void allocate(Bridge.Call call) throws IOException, YarnException {
    AllocateResponse response = heartbeat();
    if (response == null) {
      return;
    }
    for (Container container : response.getAllocatedContainers()) {
      if (!asks.isEmpty()) {
        scheduler.removeContainerRequest(asks.pop());
      }
      granted.put(container.getId().toString(), container);
      call.row("granted", container.getId(), container.getNodeId().getHost(), container.getNodeId().getPort());
    }
    for (ContainerStatus status : response.getCompletedContainersStatuses()) {
      call.row("ended", status.getContainerId(), status.getExitStatus(), status.getDiagnostics());
    }
    for (Object[] row = unstarted.poll(); row != null; row = unstarted.poll()) {
      call.row(row);
    }
    for (PreemptionContainer victim : victims(response.getPreemptionMessage())) {
      call.row("preempting", victim.getId());
    }
    if (response.getAvailableResources() != null) {
      call.row("headroom", response.getAvailableResources().getMemorySize());
    }
  }

  /** Returns null while the ResourceManager has not answered, so that other calls need not wait for it. */
  private AllocateResponse heartbeat() throws IOException, YarnException {
    if (pending == null) {
      pending = heart.submit(() -> scheduler.allocate(0));
    }
    try {
      AllocateResponse response = pending.get(HEARTBEAT_WAIT_MS, TimeUnit.MILLISECONDS);
      pending = null;
      return response;
    } catch (TimeoutException | InterruptedException late) {
      return null;
    } catch (ExecutionException failed) {
      pending = null;
      if (failed.getCause() instanceof YarnException) {
        throw (YarnException) failed.getCause();
      }
      throw new IOException(failed.getCause().getMessage(), failed.getCause());
    }
  }

  private static List<PreemptionContainer> victims(PreemptionMessage warning) {
    List<PreemptionContainer> victims = new ArrayList<>();
    if (warning != null && warning.getStrictContract() != null) {
      victims.addAll(warning.getStrictContract().getContainers());
    }
    if (warning != null && warning.getContract() != null) {
      victims.addAll(warning.getContract().getContainers());
    }
    return victims;
  }

  /** A worker gets the file systems' tokens, and neither our own token nor our secret. */
  private void start(Bridge.Call call) throws IOException {
    Container container = granted.remove(call.text());
    Credentials credentials = new Credentials();
    UserGroupInformation.getCurrentUser().getCredentials().getAllTokens().stream()
        .filter(token -> !token.getKind().toString().equals("YARN_AM_RM_TOKEN"))
        .forEach(token -> credentials.addToken(token.getService(), token));
    ContainerLaunchContext context = storage.launchContext(call, credentials);
    starters.execute(
        () -> {
          try {
            nodes.startContainer(container, context);
          } catch (IOException | YarnException | RuntimeException error) {
            unstarted.add(new Object[] {"unstarted", container.getId(), error.getMessage()});
          }
        });
  }
}
