import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.yarn.api.records.ApplicationReport;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.exceptions.YarnException;

/**
 * Asks the cluster what the tests want to know, which saves them a JVM for each question. `GET /TAG`
 * gives a line for each application with that tag: id, name, type, final status, whether its staging
 * directory exists, tracking URL and diagnostics, with tabs between. The port is in the file `inspector`.
 */
final class Inspector {
  private Inspector() {}

  static void start(Configuration conf) throws IOException {
    YarnClient yarn = YarnClient.createYarnClient();
    yarn.init(conf);
    yarn.start();
    FileSystem fs = FileSystem.get(conf);
    HttpServer server = HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 0);
    server.createContext(
        "/",
        exchange -> {
          StringBuilder lines = new StringBuilder();
          try {
            for (ApplicationReport report : yarn.getApplications()) {
              if (report.getApplicationTags().contains(exchange.getRequestURI().getPath().substring(1))) {
                lines.append(describe(report, fs)).append('\n');
              }
            }
          } catch (YarnException error) {
            throw new IOException(error);
          }
          exchange.sendResponseHeaders(200, 0);
          exchange.getResponseBody().write(lines.toString().getBytes(StandardCharsets.UTF_8));
          exchange.close();
        });
    server.start();
    Files.writeString(java.nio.file.Path.of("inspector"), Integer.toString(server.getAddress().getPort()));
  }

  private static String describe(ApplicationReport report, FileSystem fs) throws IOException {
    Path staging = new Path("/user/" + report.getUser() + "/.mpictl");
    boolean staged = !fs.exists(staging) || fs.exists(new Path(staging, report.getApplicationId().toString()));
    return String.join(
        "\t",
        report.getApplicationId().toString(),
        report.getName(),
        report.getApplicationType(),
        report.getFinalApplicationStatus().toString(),
        Boolean.toString(staged),
        report.getOriginalTrackingUrl(),
        report.getDiagnostics().replaceAll("\\s", " "));
  }
}
