import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import jdk.jfr.Configuration;
import jdk.jfr.Recording;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordedFrame;
import jdk.jfr.consumer.RecordingFile;

/** Writes a flight recording of itself, and prints each event's type, stack and weight as the JDK reads them. */
public class Flight {
    static final Object LEDGER = new Object();
    static volatile Object result;

    static void work() {
        for (int round = 0; round < 8; round++) {
            synchronized (LEDGER) {
                LockSupport.parkNanos(15_000_000);
            }
            for (int item = 0; item < 20_000; item++) {
                result = String.format("%x", item).getBytes();
            }
        }
    }

    static long weight(RecordedEvent event) {
        for (String bytes : new String[] {"weight", "tlabSize", "allocationSize"}) {
            if (event.hasField(bytes)) {
                return event.getLong(bytes);
            }
        }
        return event.getDuration().isZero() ? 1 : event.getDuration().toNanos();
    }

    static void print(RecordedEvent event) {
        List<String> frames = new ArrayList<>();
        for (RecordedFrame frame : event.getStackTrace().getFrames()) {
            frames.add(frame.getMethod().getType().getName() + "." + frame.getMethod().getName());
        }
        Collections.reverse(frames);
        System.out.println(event.getEventType().getName() + " " + String.join(";", frames) + " " + weight(event));
    }

    public static void main(String[] arguments) throws Exception {
        try (Recording recording = new Recording(Configuration.getConfiguration("profile"))) {
            recording.enable("jdk.JavaMonitorEnter").withoutThreshold();
            recording.start();
            Thread other = new Thread(Flight::work);
            synchronized (LEDGER) {
                other.start();
                while (other.getState() != Thread.State.BLOCKED) {
                    Thread.sleep(1);
                }
            }
            // Starting another recording ends a chunk.
            try (Recording second = new Recording()) {
                second.start();
                work();
            }
            other.join();
            recording.dump(Paths.get(arguments[0]));
        }
        for (RecordedEvent event : RecordingFile.readAllEvents(Paths.get(arguments[0]))) {
            if (event.getStackTrace() != null) {
                print(event);
            }
        }
    }
}
