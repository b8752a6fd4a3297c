import java.io.ByteArrayOutputStream;
import java.io.ObjectOutputStream;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import java.util.TreeMap;
import java.util.stream.Collectors;
import java.util.zip.GZIPOutputStream;

/** tests/cli/support/shop.rs describes the modes. In `threads`, the main thread also keeps the collector busy. */
public class Shop {
    static volatile long total;
    static volatile Object result;
    static final Object LEDGER = new StringBuilder();
    static final ArrayDeque<byte[][]> CACHE = new ArrayDeque<>();

    static long spin(int steps) {
        long hash = total;
        for (int step = 0; step < steps; step++) {
            hash = hash * 6364136223846793005L + (hash >>> 17) + step;
        }
        return hash;
    }

    static void sixty() {
        total = spin(60_000);
    }

    static void thirty() {
        total = spin(30_000);
    }

    static void ten() {
        total = spin(10_000);
    }

    static void split() {
        for (int round = 0; round < 50; round++) {
            sixty();
            thirty();
            ten();
        }
    }

    static void library() throws Exception {
        List<String> items = new ArrayList<>();
        for (int id = 0; id < 300; id++) {
            items.add(String.format("%05d item-%x", id * 7919 % 1000, id));
        }
        result = items.stream().sorted().map(item -> item.replaceAll("[a-f]+", "_"))
            .collect(Collectors.groupingBy(item -> item.substring(0, 3), TreeMap::new, Collectors.joining(",")));
        try (ObjectOutputStream out = new ObjectOutputStream(new GZIPOutputStream(new ByteArrayOutputStream()))) {
            out.writeObject(result);
        }
    }

    static void nap(long millis) {
        try {
            Thread.sleep(millis);
        } catch (InterruptedException interruption) {
            throw new IllegalStateException(interruption);
        }
    }

    static void post() {
        while (true) {
            synchronized (LEDGER) {
                nap(20);
            }
            nap(1);
        }
    }

    static void fill() {
        byte[][] entries = new byte[20_000][];
        for (int index = 0; index < entries.length; index++) {
            entries[index] = new byte[64];
        }
        CACHE.add(entries);
        if (CACHE.size() > 40) {
            CACHE.poll();
        }
    }

    public static void main(String[] arguments) throws Exception {
        String mode = arguments[0];
        if (mode.equals("threads")) {
            new Thread(() -> nap(1_000_000), "night-porter-of-the-east-wing").start();
            for (int count = 0; count < 3; count++) {
                new Thread(Shop::post).start();
            }
        }
        System.out.println("ready");
        while (true) {
            if (mode.equals("threads")) {
                fill();
            } else if (mode.equals("split")) {
                split();
            } else {
                library();
            }
            System.out.print(".");
            System.out.flush();
        }
    }
}
