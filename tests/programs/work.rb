# Computes and allocates. The argument is the seconds to work.

def checksum(seed)
  words = Hash.new(0)
  step = 0
  words[(seed * (step += 1) % 977).to_s] += step while step < 3000
  words.size
end

def serve(seconds)
  seed = 1
  seed += checksum(seed) while Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) < seconds
end

puts 'ready'
$stdout.flush
serve(Float(ARGV[0]))
