import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.TreeMap;
import java.util.concurrent.Executors;

/** An HTTP server that computes and allocates for each request. The argument is its port. */
public class Server {
    static long checksum(int seed) {
        TreeMap<String, Integer> words = new TreeMap<>();
        for (int step = 0; step < 3000; step++) {
            words.merge(Integer.toString(seed * step % 977), step, Integer::sum);
        }
        return words.hashCode();
    }

    static void handle(HttpExchange exchange) throws IOException {
        byte[] body = Long.toString(checksum(exchange.hashCode())).getBytes();
        exchange.sendResponseHeaders(200, body.length);
        exchange.getResponseBody().write(body);
        exchange.close();
    }

    public static void main(String[] arguments) throws IOException {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        int port = Integer.parseInt(arguments[0]);
        HttpServer server = HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), port), 0);
        server.createContext("/", Server::handle);
        server.setExecutor(Executors.newFixedThreadPool(2));
        server.start();
        System.out.println("ready " + System.getProperty("mine", ""));
    }
}
