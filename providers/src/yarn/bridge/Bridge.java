package mpictl;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.Deque;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.ipc.RemoteException;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * Makes Hadoop's calls for mpictl, and decides nothing. A request is one line: a verb and its
 * fields. The answer is any number of "row" lines and then "ok" or "error". Words are separated by
 * one space, and every field is in base 64. The bridge exits when its input ends.
 */
public final class Bridge {
  private Bridge() {}

  /** One request, whose fields are taken in order, and its answer. */
  static final class Call {
    final String verb;
    private final Deque<String> fields;
    private final PrintStream out;

    Call(String line, PrintStream out) {
      this.fields = new ArrayDeque<>(Arrays.asList(line.split(" ", -1)));
      this.verb = fields.remove();
      this.out = out;
    }

    boolean hasMore() {
      return !fields.isEmpty();
    }

    byte[] bytes() {
      return Base64.getDecoder().decode(fields.remove());
    }

    String text() {
      return new String(bytes(), UTF_8);
    }

    /** Null for an empty field. */
    String optional() {
      String text = text();
      return text.isEmpty() ? null : text;
    }

    int number() {
      return Integer.parseInt(text());
    }

    /** One field that holds a line for each item. */
    List<String> list() {
      String text = text();
      return text.isEmpty() ? new ArrayList<>() : Arrays.asList(text.split("\n"));
    }

    void row(Object... values) {
      say("row", values);
    }

    private void say(String word, Object... values) {
      StringBuilder line = new StringBuilder(word);
      for (Object value : values) {
        byte[] bytes =
            value instanceof byte[] ? (byte[]) value : (value == null ? "" : value.toString()).getBytes(UTF_8);
        line.append(' ').append(Base64.getEncoder().encodeToString(bytes));
      }
      out.println(line);
    }
  }

  public static void main(String[] args) throws IOException {
    PrintStream out = System.out;
    System.setOut(System.err);
    Configuration conf = new YarnConfiguration();
    Storage storage = new Storage(conf);
    Submitter submitter = null;
    Master master = null;
    BufferedReader in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = in.readLine(); line != null; line = in.readLine()) {
      Call call = new Call(line, out);
      try {
        // This reads the site's files, so that a broken one is not met within some class's initialiser.
        conf.size();
        if (call.verb.startsWith("fs.")) {
          storage.serve(call);
        } else if (call.verb.startsWith("master.")) {
          master = master == null ? new Master(conf, storage) : master;
          master.serve(call);
        } else {
          submitter = submitter == null ? new Submitter(conf, storage) : submitter;
          submitter.serve(call);
        }
        call.say("ok");
      } catch (Exception | LinkageError error) {
        error.printStackTrace();
        Throwable told = error.getMessage() == null && error.getCause() != null ? error.getCause() : error;
        String type = told instanceof RemoteException ? ((RemoteException) told).getClassName() : told.getClass().getName();
        call.say("error", type.replaceAll(".*[.$]", ""), told.getMessage());
      }
      out.flush();
    }
    // Hadoop's shutdown hooks would wait for connections that no longer matter.
    Runtime.getRuntime().halt(0);
  }
}
