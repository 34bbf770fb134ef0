package mpictl;

import java.io.IOException;
import java.io.InputStream;
import java.net.HttpURLConnection;
import java.net.URI;
import java.security.GeneralSecurityException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.authentication.client.AuthenticatedURL;
import org.apache.hadoop.security.authentication.client.AuthenticationException;
import org.apache.hadoop.security.authentication.client.ConnectionConfigurator;
import org.apache.hadoop.security.ssl.SSLFactory;
import org.apache.hadoop.yarn.conf.HAUtil;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/** Reads the scheduler's page of the ResourceManager's web service, which alone shows a queue's limit for one user. */
final class SchedulerPage {
  private static final int CONNECT_TIMEOUT_MS = 1000;
  private static final int READ_TIMEOUT_MS = 5000;
  private static final int PIECE_BYTES = 64 << 10;
  private static final int MOST_BYTES = 32 << 20;

  private SchedulerPage() {}

  /** Answers with the JSON page of the first ResourceManager that gives one, a piece in each row. */
  static void send(Configuration conf, Bridge.Call call) throws IOException {
    try (InputStream in = fetch(conf)) {
      byte[] piece = new byte[PIECE_BYTES];
      long total = 0;
      for (int length = in.read(piece); length >= 0; length = in.read(piece)) {
        total += length;
        if (total > MOST_BYTES) {
          throw new IOException("the scheduler's page is larger than " + MOST_BYTES + " bytes");
        }
        call.row((Object) Arrays.copyOf(piece, length));
      }
    }
  }

  private static InputStream fetch(Configuration conf) throws IOException {
    IOException failure = new IOException("no ResourceManager is configured");
    for (String address : addresses(conf)) {
      try {
        return open(conf, address).getInputStream();
      } catch (IOException | AuthenticationException | GeneralSecurityException error) {
        failure = new IOException(address + ": " + error.getMessage(), error);
      }
    }
    throw failure;
  }

  private static HttpURLConnection open(Configuration conf, String address)
      throws IOException, AuthenticationException, GeneralSecurityException {
    SSLFactory tls = YarnConfiguration.useHttps(conf) ? new SSLFactory(SSLFactory.Mode.CLIENT, conf) : null;
    if (tls != null) {
      tls.init();
    }
    ConnectionConfigurator configurator =
        connection -> {
          connection.setConnectTimeout(CONNECT_TIMEOUT_MS);
          connection.setReadTimeout(READ_TIMEOUT_MS);
          connection.setRequestProperty("Accept", "application/json");
          return tls == null ? connection : tls.configure(connection);
        };
    URI page = URI.create((tls == null ? "http://" : "https://") + address + "/ws/v1/cluster/scheduler");
    HttpURLConnection anonymous = configurator.configure((HttpURLConnection) page.toURL().openConnection());
    if (anonymous.getResponseCode() != HttpURLConnection.HTTP_UNAUTHORIZED) {
      return anonymous;
    }
    anonymous.disconnect();
    try {
      return UserGroupInformation.getCurrentUser()
          .doAs(
              (java.security.PrivilegedExceptionAction<HttpURLConnection>)
                  () -> new AuthenticatedURL(null, configurator).openConnection(page.toURL(), new AuthenticatedURL.Token()));
    } catch (InterruptedException | java.lang.reflect.UndeclaredThrowableException error) {
      throw new AuthenticationException(error);
    }
  }

  private static List<String> addresses(Configuration conf) {
    boolean https = YarnConfiguration.useHttps(conf);
    String key = https ? YarnConfiguration.RM_WEBAPP_HTTPS_ADDRESS : YarnConfiguration.RM_WEBAPP_ADDRESS;
    List<String> all = new ArrayList<>();
    if (!HAUtil.isHAEnabled(conf)) {
      all.add(conf.get(key));
      return all;
    }
    int port = https ? YarnConfiguration.DEFAULT_RM_WEBAPP_HTTPS_PORT : YarnConfiguration.DEFAULT_RM_WEBAPP_PORT;
    for (String id : HAUtil.getRMHAIds(conf)) {
      String host = conf.get(HAUtil.addSuffix(YarnConfiguration.RM_HOSTNAME, id));
      all.add(conf.get(HAUtil.addSuffix(key, id), host + ":" + port));
    }
    return all;
  }
}
