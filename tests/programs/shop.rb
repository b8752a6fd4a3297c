# tests/cli/support/shop.rs describes the modes.

%w[json pp set time uri].each { |library| require library }

class Shop
  ITEMS = (1..60).map { |id| { id: id, name: "item #{id}", tags: Set.new(%w[a b c]), at: Time.at(id * 99_999).utc.iso8601 } }

  def spin(steps)
    total = step = 0
    total += (step += 1) * step % 7 while step < steps
    total
  end

  def sixty = spin(1800)

  def thirty = spin(900)

  def ten = spin(300)

  def split
    round = 0
    while (round += 1) <= 200
      sixty
      thirty
      ten
    end
  end

  def library
    PP.pp(ITEMS, +'', 60)
    ITEMS.each { |item| [URI.parse("http://shop/item?id=#{item[:id]}").query, Time.parse(item[:at]).year] }
    JSON.parse(JSON.generate(ITEMS))
  end

  def nap = sleep

  def threads
    sleeper = Thread.new { nap }
    # A thread that has entered `nap` may still wait for the VM lock, so the others start only once it sleeps.
    Thread.pass until sleeper.status == 'sleep'
    3.times { Thread.new { loop { split } } }
    puts 'ready'
    sleeper.join
  end
end

$stdout.sync = true
shop = Shop.new
shop.threads if ARGV[0] == 'threads'
puts 'ready'
loop do
  ARGV[0] == 'split' ? shop.split : shop.library
  print '.'
end
